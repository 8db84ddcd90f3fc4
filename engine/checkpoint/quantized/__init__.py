"""safetensors with a `quantization_config`. The tensors that hold a matrix between them become one."""
