"""Images: decoding, cropping, resizing and the cache of decoded pixels."""
