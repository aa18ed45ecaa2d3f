"""Archives, their format versions and the migrations between them."""
