"""Translates the IR and the native support library to machine code, through LLVM."""
