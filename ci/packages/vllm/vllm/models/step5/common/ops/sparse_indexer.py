"""Stands in for a model's indexer, of which its kernels' file names only a type."""

DecodeIndexerMetadata = object
