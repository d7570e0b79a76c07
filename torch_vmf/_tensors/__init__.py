"""Helpers in plain torch, which know no op and no distribution."""
