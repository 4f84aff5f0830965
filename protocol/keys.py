"""The shared key, and what is derived from it: handshake proofs and CURVE keys."""

import hmac
from pathlib import Path
from typing import Literal

import zmq
from zmq.utils import z85

from protocol.addresses import Address
from protocol.errors import SetupError
from protocol.options import LinkOptions

MIN_KEY_BYTES = 16
HOW_TO_SET = "Give every stage the same --shared-key, EPD_SHARED_KEY or --shared-key-file."


class SharedKey:
    """With no key set it is the empty key, so there is one handshake, and a key on one side only fails it."""

    def __init__(self, options: LinkOptions) -> None:
        self._secret = _read(options)
        self.encrypt = options.encrypt
        if self.encrypt and not self._secret:
            raise SetupError(f"--encrypt needs a shared key. {HOW_TO_SET}")

    def bindable(self, text: str) -> Address:
        """The address to bind for `text`, if this key allows it."""
        try:
            address = Address.parse(text).resolve()[0]
        except OSError as error:
            raise SetupError(f"Cannot resolve {text}: {error.strerror}.") from None
        if not address.is_local and not self._secret:
            raise SetupError(f"Other machines can reach {text}, so it needs a shared key. {HOW_TO_SET}")
        return address

    def proof(self, role: Literal["caller", "worker"], nonces: bytes) -> bytes:
        """The role keeps one side's proof from being echoed back as the other's."""
        return hmac.digest(self._secret, role.encode() + nonces, "sha256")

    def channel_proof(self, role: Literal["caller", "worker"], nonces: bytes, place: int = 0) -> bytes:
        """For one of the payload connections of the link whose handshake had these nonces."""
        return self.proof(role, b"channel" + bytes([place]) + nonces)

    def protect(self, socket: zmq.Socket, role: Literal["caller", "worker"]) -> None:
        """Turn CURVE on if it is asked for. Call before bind or connect."""
        if not self.encrypt:
            return
        secret = z85.encode(hmac.digest(self._secret, b"curve", "sha256"))
        if role == "worker":
            socket.curve_secretkey = secret
            socket.curve_server = True
        else:
            socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
            socket.curve_serverkey = zmq.curve_public(secret)


def _read(options: LinkOptions) -> bytes:
    if options.shared_key and options.shared_key_file:
        raise SetupError("Set --shared-key or --shared-key-file, not both.")
    if options.shared_key_file:
        try:
            secret = Path(options.shared_key_file).read_bytes().strip()
        except OSError as error:
            raise SetupError(f"Cannot read the shared key from {options.shared_key_file}: {error.strerror}.") from None
    elif options.shared_key:
        secret = options.shared_key.encode().strip()
    else:
        return b""
    if len(secret) < MIN_KEY_BYTES:
        raise SetupError(f"The shared key needs {MIN_KEY_BYTES} characters or more. Try `openssl rand -hex 32`.")
    return secret
