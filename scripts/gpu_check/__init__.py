"""The checks that need a GPU. scripts/gpu-check starts them, and docs/gpu-check.md describes them."""
