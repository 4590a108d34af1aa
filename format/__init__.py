"""What is on disk. This folder itself holds the declarations: schemas, tensors, scalar types and errors."""
