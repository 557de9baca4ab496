"""`gf.Matrix`, its constructors and its algebra."""
