//go:build linux

package api

import (
	"testing"

	"github.com/tutti/tutti/internal/testenv"
)

func pythonAPI(t *testing.T, pkg string) []string {
	return lines(output(t, "", testenv.Conda(t, "pytorch")+"/bin/python", "testdata/names.py", pkg))
}

func TestBreaksInPythonAreCaught(t *testing.T) {
	judge(t, "p/_comm.py", `class Comm(Base):
    def __init__(self, _inner):
        self.rank = self._own = 0
    def send(self, array, to, tag=0): ...
`, func(folder string) []string {
		write(t, folder+"/p/__init__.py", "from ._comm import Comm\n__all__ = ['Comm']\n")
		return pythonAPI(t, folder+"/p")
	}, []change{
		{"(Base)", "", breaks},
		{"self.rank", "self._rank", breaks},
		{"to,", "peer,", breaks},
		{"to,", "to, root,", breaks},
		{"tag=0", "tag=1", breaks},
		{"tag=0", "wait=True, tag=0", breaks},
		{"tag=0", "tag=0, wait=True", adds},
		{"_inner", "_inner, _more", harmless},
		{"_inner", "size", adds},
		{"_own", "_mine", harmless},
	})
}
