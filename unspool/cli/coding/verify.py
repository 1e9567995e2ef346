"""`unspool verify`"""

import argparse
from pathlib import Path

from tqdm import tqdm

from unspool.cli.coding.folders import Folder, count, is_image, nic_paths
from unspool.cli.coding.originals import largest_error, not_kept, read_original
from unspool.codec import Codec, read_header, read_tags
from unspool.common.errors import InputError
from unspool.tiff.metadata import names_of


def verify(args: argparse.Namespace) -> None:
    codec = Codec(args.checkpoint, args.device)
    if not args.original.is_dir():
        path = (
            nic_paths([args.original], args.original.parent, args.file)[args.original]
            if args.file.is_dir()
            else args.file
        )
        _verify_file(codec, args.original, path, args)
        return
    if not args.file.is_dir():
        raise InputError(f"{args.original} is a folder, and {args.file} is not. Give the folder that `encode` wrote.")
    folder, errors = Folder(args.original, is_image, "an image"), []
    paths = nic_paths(folder.files, args.original, args.file)

    def check(original: Path) -> None:
        if not paths[original].exists():
            raise InputError(f"{original} has not been encoded: there is no {paths[original]}.")
        errors.append(_verify_file(codec, original, paths[original], args))

    folder.each(check, args.original.name)
    print(f"{len(errors):,} of {count(len(paths), 'image')} passed, with a largest error of {max(errors, default=0)}.")
    folder.finish(expected=paths.values())


def _verify_file(codec: Codec, original: Path, path: Path, args: argparse.Namespace) -> int:
    header = read_header(path)
    picture = read_original(original, args.page, takes_stacks=header.pages > 1 or header.method == "exact")
    try:
        error = largest_error(codec, picture, path, header, args.page)
    except InputError as fault:
        raise InputError(f"{fault} Keep {original}.") from None
    for bound, kind in ((header.max_error, "its recorded bound"), (args.max_error, "--max-error")):
        if bound is not None and error > bound:
            raise InputError(f"{path}: largest error {error}, which breaks {kind} of {bound}. Keep {original}.")
    verdict = (
        "and no bound: the file is lossy" if header.max_error is None else f"within its bound of {header.max_error}"
    )
    kept = read_tags(path)
    missing = [*names_of({code: tag for code, tag in picture.tags.items() if kept.get(code) != tag})]
    missing += not_kept(original, picture)
    tqdm.write(f"{path}: largest error {error}, {verdict}." + (f" Not kept: {', '.join(missing)}." if missing else ""))
    return error
