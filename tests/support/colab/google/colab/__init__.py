"""A stub of the parts of `google.colab` that the notebook uses. tests/support/hosted.py describes the machine."""
