"""Values, code and errors as bytes, and back."""
