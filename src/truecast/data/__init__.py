"""Folders, tables, tensor files and iterables as streams of samples."""
