"""The workers, threads and DALI pipelines that make batches."""
