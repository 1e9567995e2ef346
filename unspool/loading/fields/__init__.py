"""What a sample holds: images, labels, masks, boxes and text."""
