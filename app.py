"""Opens the Trickletune app."""

from trickletune import launch

if __name__ == "__main__":
    launch()
