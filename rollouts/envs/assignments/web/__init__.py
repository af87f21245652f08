"""Web development: a drawing, a page or a WebGL scene, compared with a reference in Chromium."""
