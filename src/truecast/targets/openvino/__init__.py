"""OpenVINO files, and their runtime."""
