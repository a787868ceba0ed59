"""Compares one training step of the installed cuembed with the installed PyTorch's own."""

import torch

import cuembed

for device in ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]:
    table = torch.randn(100, 16, device=device, requires_grad=True)
    indices = torch.randint(100, (32, 5), device=device)
    grad_output = torch.randn(32, 16, device=device)
    expected = torch.nn.functional.embedding_bag(indices, table, mode="mean")
    expected.backward(grad_output)

    out, t = cuembed.forward(table.detach(), indices, mode="mean", return_transpose=True)
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(cuembed.backward(grad_output, t), table.grad)
    print(f"PyTorch {torch.__version__} agrees on {device}")
