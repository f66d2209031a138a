package handshake

import (
	"bytes"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
)

const token = "correct horse battery staple"

func newKey(t testing.TB, token, name string, encrypt bool) *Key {
	k, err := NewKey(token, name, encrypt)
	if err != nil {
		t.Fatal(err)
	}
	return k
}

// A tap records what is written to a connection.
type tap struct {
	net.Conn
	written bytes.Buffer
}

func (c *tap) Write(p []byte) (int, error) {
	c.written.Write(p)
	return c.Conn.Write(p)
}

type meeting struct {
	client, server       tap
	clientErr, serverErr error
	heard                string // by the server, then by the client
}

// meet shakes hands, after which the server sends "weights".
func meet(client, server *Key) *meeting {
	m := new(meeting)
	m.client.Conn, m.server.Conn = net.Pipe()
	var running sync.WaitGroup
	var greeting []byte
	running.Go(func() {
		defer m.server.Close()
		conn, err := server.Server(&m.server, func(b []byte) []byte { greeting = b; return []byte("welcome") })
		if m.serverErr = err; err == nil {
			conn.Write([]byte("weights"))
		}
	})
	conn, answer, err := client.Client(&m.client, []byte("hello"))
	var data []byte
	if m.clientErr = err; err == nil {
		data, _ = io.ReadAll(conn)
	}
	m.client.Close()
	running.Wait()
	m.heard = strings.TrimSpace(string(greeting) + " " + string(answer) + " " + string(data))
	return m
}

func TestHoldersOfTheTokenMeet(t *testing.T) {
	for _, encrypt := range []bool{false, true} {
		client := newKey(t, token, "job", encrypt)
		m := meet(client, newKey(t, token, "job", encrypt))
		if m.clientErr != nil || m.serverErr != nil || m.heard != "hello welcome weights" {
			t.Fatalf("heard %q; %v; %v", m.heard, m.clientErr, m.serverErr)
		}
		traffic := append(m.client.written.Bytes(), m.server.written.Bytes()...)
		if bytes.Contains(traffic, []byte(token)) || bytes.Contains(traffic, client.secret) {
			t.Error("the token was sent")
		}
		if readable := bytes.Contains(traffic, []byte("weights")); readable == encrypt {
			t.Errorf("with encryption %v, the data is readable: %v", encrypt, readable)
		}
	}
}

func TestOthersDoNot(t *testing.T) {
	for _, c := range []struct {
		client *Key
		want   error
		heard  string
	}{
		{newKey(t, "wrong", "job", false), ErrToken, ""},
		{newKey(t, token, "other job", false), ErrOtherJob, ""},
		{newKey(t, token, "job", true), ErrEncryption, "hello welcome"},
	} {
		if m := meet(c.client, newKey(t, token, "job", false)); m.clientErr != c.want || m.serverErr == nil || m.heard != c.heard {
			t.Errorf("want %q; heard %q, the client got %v, and the server %v", c.want, m.heard, m.clientErr, m.serverErr)
		}
	}
}

// A script is a connection that has only these bytes to read, and discards what is written.
type script struct {
	net.Conn
	io.Reader
}

func (s script) Read(p []byte) (int, error)  { return s.Reader.Read(p) }
func (s script) Write(p []byte) (int, error) { return len(p), nil }

// FuzzHandshake plays bytes to each end. Its seeds are a replay of a real handshake.
func FuzzHandshake(f *testing.F) {
	key := newKey(f, token, "job", false)
	m := meet(key, key)
	f.Add(m.client.written.Bytes())
	f.Add(m.server.written.Bytes())
	f.Add([]byte(magic + strings.Repeat("\xff", 100)))
	f.Add([]byte("GET / HTTP/1.1\r\n\r\n"))
	f.Fuzz(func(t *testing.T, stream []byte) {
		_, err := key.Server(script{Reader: bytes.NewReader(stream)}, func([]byte) []byte {
			t.Error("the server believed a recording")
			return nil
		})
		if _, answer, clientErr := key.Client(script{Reader: bytes.NewReader(stream)}, []byte("hello")); err == nil || clientErr == nil || answer != nil {
			t.Errorf("%q was admitted", stream)
		}
	})
}

func TestTLSNeedsTheKeyThatWasVouchedFor(t *testing.T) {
	client, server := newKey(t, token, "job", true), newKey(t, token, "job", true)
	impostor := newKey(t, "wrong", "job", true).identity
	impostor.public, server.identity = server.identity.public, impostor
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	owner := NewListener(listener, server, func(v *Incoming) {
		if conn, err := v.Shake(func([]byte) []byte { return nil }); err == nil {
			conn.Close()
		}
	})
	defer owner.Wait()
	defer owner.Close()
	conn, err := net.Dial("tcp", listener.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	if _, _, err := client.Client(conn, nil); err == nil || !strings.Contains(err.Error(), "vouched") {
		t.Errorf("a server with another TLS key gave %v", err)
	}
}

func TestUserToken(t *testing.T) {
	home := t.TempDir()
	t.Setenv("HOME", home)
	tokens := make([]string, 8)
	var running sync.WaitGroup
	for i := range tokens {
		running.Go(func() {
			var err error
			if tokens[i], err = UserToken(); err != nil {
				t.Error(err)
			}
		})
	}
	running.Wait()
	files, _ := filepath.Glob(filepath.Join(home, ".tutti", "*"))
	if len(tokens[0]) < 26 || strings.Count(strings.Join(tokens, " "), tokens[0]) != len(tokens) || len(files) != 1 {
		t.Fatalf("got the tokens %q and the files %q", tokens, files)
	}
	os.WriteFile(files[0], []byte("\ufeffby hand\r\n"), 0o600)
	if token, err := UserToken(); token != "by hand" {
		t.Errorf("a file saved by an editor gave %q, %v", token, err)
	}
	for _, text := range []string{"\xff\xfea\x00b\x00", "# mine\nsecret\n"} {
		os.WriteFile(files[0], []byte(text), 0o600)
		if token, err := UserToken(); err == nil || !strings.Contains(err.Error(), "on one line, in UTF-8") {
			t.Errorf("%q gave %q, %v", text, token, err)
		}
	}
	os.Chmod(files[0], 0o644)
	if _, err := UserToken(); err == nil || !strings.Contains(err.Error(), "others have access") {
		t.Errorf("a file that all can read gave %v", err)
	}
}
