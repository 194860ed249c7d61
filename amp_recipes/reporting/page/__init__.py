"""``amp-recipes report``: one page about the runs in a folder."""
