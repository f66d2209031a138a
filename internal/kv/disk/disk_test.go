package disk

import (
	"io"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"
)

func TestReplaceKeepsLinksAndPermissions(t *testing.T) {
	dir, write := t.TempDir(), func(f *os.File) error { _, err := f.WriteString("new"); return err }
	file, link := filepath.Join(dir, "file"), filepath.Join(dir, "link")
	for _, err := range []error{os.WriteFile(file, nil, 0o600), os.Symlink(file, link), Replace(link, write)} {
		if err != nil {
			t.Fatal(err)
		}
	}
	text, _ := os.ReadFile(file)
	entries, _ := os.ReadDir(dir)
	if info, err := os.Stat(file); err != nil || info.Mode() != 0o600 || string(text) != "new" || len(entries) != 2 {
		t.Errorf("the file is %v with %q, among %v: %v", info, text, entries, err)
	}
	if err := Replace(filepath.Join(dir, "absent", "file"), write); err == nil || !strings.Contains(err.Error(), "absent/file: no such") {
		t.Errorf("a missing folder gives %v", err)
	}
}

func TestAFileSystemThatSyncsNoFolderIsNoError(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("it needs /proc for such a file system")
	}
	if err := SyncDir("/proc"); err != nil {
		t.Error(err)
	}
	if SyncDir(filepath.Join(t.TempDir(), "absent")) == nil {
		t.Error("a missing folder is synced")
	}
}

// flaky fails every other read.
type flaky struct {
	io.ReaderAt
	reads int
}

func (f *flaky) ReadAt(p []byte, at int64) (int, error) {
	if f.reads++; f.reads%2 == 1 {
		return 0, syscall.EIO
	}
	return f.ReaderAt.ReadAt(p[:min(len(p), 3)], at)
}

func TestAReadErrorThatPassesIsRiddenOut(t *testing.T) {
	if text, err := io.ReadAll(Patient(&flaky{ReaderAt: strings.NewReader("whole")})); string(text) != "whole" || err != nil {
		t.Errorf("got %q, %v", text, err)
	}
}
