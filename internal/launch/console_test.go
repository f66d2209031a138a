package launch

import (
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"
)

func TestStreamsShareAFile(t *testing.T) {
	// Each write begins with the name of its stream: a and b are marked, and d is direct.
	long := strings.Repeat("x", maxLine+1)
	for _, c := range []struct {
		writes []string
		want   string
	}{
		{[]string{"aone", "btwo\nthr", "a\n\n", "bee"}, "[b] two\n[a] one\n[a] \n[b] three\n"},
		{[]string{"aone\r\ntwo\r", "a\n"}, "[a] one\r\n[a] two\r\n"},
		{[]string{"a\r1%", "a\r2%", "a\r3%\n"}, "\r[a] 1%\r[a] 2%\r[a] 3%\n"},
		{[]string{"a1%\r", "bnews\n", "a2%\r"}, "[a] 1%\r\n[b] news\n[a] 2%\r\n"},
		{[]string{"d(Pdb) ", "anews\n", "d\x00\xff"}, "(Pdb) \n[a] news\n\x00\xff"},
		{[]string{"a" + long, "ay\n"}, "[a] " + long + "y\n"},
		{[]string{"a" + long, "bnews\n", "ay\n"}, "[a] " + long + "\n[b] news\n[a] y\n"},
	} {
		file, err := os.Create(filepath.Join(t.TempDir(), "out"))
		if err != nil {
			t.Fatal(err)
		}
		out := &outlet{console: new(console), file: file}
		streams := map[byte]*stream{
			'a': {outlet: out, tail: new(tail), mark: "[a] "},
			'b': {outlet: out, tail: new(tail), mark: "[b] "},
			'd': {outlet: out, tail: new(tail), direct: true},
		}
		for _, w := range c.writes {
			_, _ = streams[w[0]].Write([]byte(w[1:]))
		}
		for _, s := range streams {
			s.flush()
		}
		file.Close()
		if got, _ := os.ReadFile(file.Name()); string(got) != c.want {
			t.Errorf("%.40q: got %.80q, want %.80q", c.writes, got, c.want)
		}
	}
}

func TestFilesThatTurnNonBlockingLoseNothing(t *testing.T) {
	var fds [2]int
	if err := syscall.Pipe(fds[:]); err != nil {
		t.Fatal(err)
	}
	r, w := os.NewFile(uintptr(fds[0]), "stdin"), os.NewFile(uintptr(fds[1]), "stdout")
	defer r.Close()
	for _, fd := range fds {
		if err := syscall.SetNonblock(fd, true); err != nil {
			t.Fatal(err)
		}
	}
	defer func(stdin *os.File) { os.Stdin = stdin }(os.Stdin)
	os.Stdin = r
	in := newInput()
	go in.read()
	want := strings.Repeat("0123456789", 200_000)
	time.AfterFunc(20*time.Millisecond, func() { // the pipe is empty at first, and then full
		_, _ = io.WriteString(&stream{outlet: &outlet{console: new(console), file: w}, tail: new(tail), direct: true}, want)
		w.Close()
	})
	var got []byte
	for chunk := range in.chunks {
		got = append(got, chunk...)
	}
	if string(got) != want {
		t.Errorf("%d of %d bytes came through", len(got), len(want))
	}
}
