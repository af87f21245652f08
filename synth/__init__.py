"""Synthesizes tasks from a web site: crawl it, build a concept graph, write and filter tasks."""
