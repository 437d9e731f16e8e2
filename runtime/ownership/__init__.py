"""A record belongs to the function that receives it, and a call that fails leaves no change behind."""
