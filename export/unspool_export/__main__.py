from unspool_export.cli import main

main()
