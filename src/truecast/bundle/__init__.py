"""The bundle: its manifest, writing, loading and report."""
