"""The Gradio app. Private: programs import `trickletune`."""
