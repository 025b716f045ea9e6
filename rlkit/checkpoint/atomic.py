from rlkit.atomic import naming, replace_file

__all__ = ["naming", "replace_file"]
