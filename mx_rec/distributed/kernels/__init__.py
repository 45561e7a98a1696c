"""The native code of the exchange. It imports only `storage` and the layers below, as the kernel cache requires."""
