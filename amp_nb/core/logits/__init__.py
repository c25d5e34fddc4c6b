"""A language model's logits, whose fp32 copies would be the peak of its memory."""
