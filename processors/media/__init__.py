"""Reading images, pages, audio and video, once for all processors and commands."""
