"""Whole contenders: proposed, examined and raced."""
