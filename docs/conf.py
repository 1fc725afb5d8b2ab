project = "parkdx"
extensions = ["myst_parser"]
myst_heading_anchors = 3
html_show_copyright = False
html_theme_options = {"page_width": "1200px", "body_max_width": "auto"}
