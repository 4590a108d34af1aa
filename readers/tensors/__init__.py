"""From the addresses of rows to the bytes of their tensors."""
