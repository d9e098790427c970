"""The Triton backend. Each op module mirrors its twin in `fastfm.fallback`."""
