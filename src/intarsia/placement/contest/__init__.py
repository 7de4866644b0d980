"""The one contest, in this process or on workers: contenders are checked, raced and confirmed."""
