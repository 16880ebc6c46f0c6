"""PyTensor graphs: an interpreter, affine analysis and custom Ops."""
