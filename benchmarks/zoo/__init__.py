"""Ten pretrained models, fine-tuned in half precision with and without the guard, against fp32."""
