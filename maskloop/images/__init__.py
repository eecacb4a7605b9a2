"""Images, from what a caller gives to the tiles that a vision tower reads. None of it needs a model's weights.

sources.py has the bytes, pictures.py reads them with Pillow, and layouts.py says how each family of models cuts a
picture into tiles.py's tiles. Pillow is optional, so pictures.py is imported only once there is an image to read.
"""
