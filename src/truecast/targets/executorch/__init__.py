"""ExecuTorch programs, delegated to XNNPACK or to OpenVINO."""
