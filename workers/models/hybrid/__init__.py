"""The decoder of Qwen4Exp: recurrent and sparse attention layers over several residual streams."""
