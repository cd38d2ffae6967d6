"""Stands in for MInference's CUDA extension. Callers list the tiles and columns themselves."""

convert_vertical_slash_indexes = None
