"""Cox's likelihood and shared frailties."""
