"""Certificates for the tests of TLS, made anew by the `openssl` command."""

import shutil
import subprocess
from pathlib import Path

import pytest

P256 = "ec -pkeyopt ec_paramgen_curve:P-256"
LEAF, CA = "basicConstraints=CA:FALSE", "basicConstraints=critical,CA:TRUE"


class Authority:
    """A CA. None of its certificates names a host."""

    def __init__(self, folder, name, parent=None):
        if not shutil.which("openssl"):
            pytest.skip("the `openssl` command is not installed")
        self.folder, self._name = folder, name
        self._root = parent._root if parent else name
        self._chain = ""
        self.own = (parent or self).issue(name, CA)
        if parent:
            self._chain = Path(self.own["tls_cert"]).read_text()

    def openssl(self, command):
        words = ["openssl", *command.split()]
        result = subprocess.run(words, cwd=self.folder, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr

    def issue(self, name, *extensions, key=P256, days=2):
        """Returns the `tls_` arguments of its holder."""
        (self.folder / "extensions").write_text("\n".join(extensions or [LEAF]))
        signer = f"-CA {self._name}.pem -CAkey {self._name}.key -CAcreateserial"
        if name == self._name:
            signer = f"-signkey {name}.key"
        self.openssl(f"req -newkey {key} -nodes -subj /CN={name} -keyout {name}.key -out request")
        self.openssl(
            f"x509 -req -in request {signer} -days {days} -extfile extensions -out {name}.pem"
        )
        with open(self.folder / f"{name}.pem", "a") as chain:
            chain.write(self._chain)
        files = {"cert": f"{name}.pem", "key": f"{name}.key", "ca": f"{self._root}.pem"}
        return {f"tls_{kind}": str(self.folder / file) for kind, file in files.items()}
