package launch_test

import (
	"bytes"
	"debug/elf"
	"encoding/binary"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/tutti/tutti/internal/testenv"
)

func TestCopyToBareHosts(t *testing.T) {
	if !enter(t) {
		return
	}
	dir, outside, sum := t.TempDir(), t.TempDir(), sumProgram(t)
	testenv.Build(t, "cmd/tutti")
	for host := 1; host <= 2; host++ {
		on(t, host, "mount -t tmpfs none '"+testenv.Path(t, "build")+"'; mount -t tmpfs none "+filepath.Dir(dir))
	}
	inDir := func(r *run) *run { r.Dir = dir; return r }
	const inodes = "find ~/.cache -type f ! -name '*.shipped' -printf '%i %P\n' | sort"

	t.Run("a Go program", func(t *testing.T) {
		inDir(tutti(t, "--hosts host0,host1,host2 --copy", sum)).exits(0).prints(sums(3)...)
		before := on(t, 1, inodes)
		inDir(tutti(t, "--hosts host0,host1 --copy", filepath.Base(sum))).
			with("PATH=" + filepath.Dir(sum) + ":" + os.Getenv("PATH")).exits(0).prints(sums(2)...)
		if after := on(t, 1, inodes); after != before || len(sortedLines(after)) != 2 {
			t.Errorf("the cache should hold tutti and the program, sent once; it had\n%s\nand has\n%s", before, after)
		}
		if files := on(t, 0, "find ~ -path '*/tutti/*'"); files != "" {
			t.Errorf("host0, which has all the files, got %s", files)
		}
	})
	t.Run("tutti itself, and no usable home", func(t *testing.T) {
		on(t, 2, "rm -r ~/.cache; touch ~/.cache")
		version := func(flags string) *run {
			r := tutti(t, "--hosts host2 "+flags, "tutti", "version")
			r.Dir = "/"
			return r
		}
		version("").exits(1, "cannot start on host2: tutti cannot be copied to ", "-x XDG_CACHE_HOME=")
		if out := version("-x XDG_CACHE_HOME=/dev/shm/it's").exits(0).stdout.String(); !strings.HasPrefix(out, "tutti ") {
			t.Errorf("got %q", out)
		}
		on(t, 2, "rm ~/.cache")
	})
	t.Run("files and folders", func(t *testing.T) {
		write(t, filepath.Join(dir, "bin/show"), "#!/bin/sh\ngrep -r . data labels; ls -d data/empty; echo kept >data/result\n", 0o755)
		write(t, filepath.Join(dir, "data/it's a $file"), "one", 0o444)
		write(t, filepath.Join(dir, "data/deep/old"), "old", 0o644)
		write(t, filepath.Join(outside, "labels"), "cat", 0o644)
		must(t, os.Mkdir(filepath.Join(dir, "data/empty"), 0o777))
		must(t, os.Symlink(filepath.Join(outside, "labels"), filepath.Join(dir, "data/link")))
		flags := "--hosts host1 --copy=data --copy bin --copy=" + filepath.Join(outside, "labels")
		inDir(tutti(t, flags, "bin/show")).exits(0).
			prints("data/it's a $file:one", "data/deep/old:old", "data/link:cat", "labels:cat", "data/empty")

		// A file changes and keeps its size, and a folder turns into a file.
		must(t, os.RemoveAll(filepath.Join(dir, "data/deep")))
		write(t, filepath.Join(dir, "data/deep"), "new", 0o644)
		write(t, filepath.Join(outside, "labels"), "dog", 0o644)
		must(t, os.Remove(filepath.Join(dir, "data/it's a $file")))
		inDir(tutti(t, flags, "bin/show")).exits(0).
			prints("data/deep:new", "data/link:dog", "labels:dog", "data/result:kept", "data/empty")
	})
	t.Run("a program for another platform", func(t *testing.T) {
		header := elf.Header64{Type: uint16(elf.ET_EXEC), Machine: uint16(elf.EM_RISCV), Version: 1}
		copy(header.Ident[:], elf.ELFMAG+"\x02\x01\x01")
		var program bytes.Buffer
		must(t, binary.Write(&program, binary.LittleEndian, header))
		write(t, filepath.Join(dir, "foreign"), program.String(), 0o755)
		inDir(tutti(t, "--hosts host1 --copy", "./foreign")).exits(126, "cannot start on host1: it is linux/", "built for linux/riscv64")
	})
	t.Run("a host of another platform", func(t *testing.T) {
		on(t, 2, `printf '#!/bin/sh\necho Darwin arm64\n' >~/uname; chmod +x ~/uname; echo 'PATH=~:$PATH' >~/.bashrc`)
		inDir(tutti(t, "--hosts host2 --copy", sum)).exits(1, "cannot start on host2: it is darwin/arm64")
	})
}

func TestCopyRefusesWhatIsAmbiguous(t *testing.T) {
	a, b := filepath.Join(t.TempDir(), "data"), filepath.Join(t.TempDir(), "data")
	write(t, a, "a", 0o644)
	write(t, b, "b", 0o644)
	tutti(t, "-n 1 --copy="+a+" --copy="+b, "true").exits(1, "would take the place of "+a)

	r := tutti(t, "-n 1 --copy=.", "true")
	must(t, os.Symlink(".", filepath.Join(r.Dir, "loop")))
	r.exits(1, "loop links to a folder that holds it")
}
