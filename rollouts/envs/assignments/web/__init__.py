"""Web development: a drawing, a page or a WebGL scene, held to a reference in Chromium."""
