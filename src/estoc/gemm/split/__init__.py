"""float32 products as sums of bfloat16 products, which the tensor cores compute."""
