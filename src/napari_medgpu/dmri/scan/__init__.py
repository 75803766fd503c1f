"""What a scan's gradients and values say before any model is fitted."""
