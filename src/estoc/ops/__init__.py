"""The PyTorch face: tensors in, tensors out."""
