"""Users' files of rows: JSONL, JSON, Parquet, CSV and TSV, plain or gzipped."""
