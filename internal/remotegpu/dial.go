package remotegpu

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/tutti/tutti/internal/job/handshake"
	"github.com/tutti/tutti/internal/remotegpu/protocol"
)

// shared is the client of this process. It lives as long as the process, and so does its failure.
var shared = sync.OnceValues(func() (*Client, error) {
	if !Wanted() {
		return nil, protocol.Errorf(protocol.Unavailable, "no GPU server is named; start the program with tutti run --gpu HOST:PORT")
	}
	config, err := FromEnv("")
	if err != nil {
		return nil, protocol.Errorf(protocol.Unavailable, "%v", err)
	}
	return Dial(config)
})

// Count returns the number of GPUs on the server that the environment names.
func Count() (int, error) {
	c, err := shared()
	if err != nil {
		return 0, err
	}
	return len(c.devices), nil
}

// Open returns a GPU of that server; the same Device each time.
func Open(ordinal int) (*Device, error) {
	c, err := shared()
	if err != nil {
		return nil, err
	}
	return c.Device(ordinal)
}

// Status returns the server's description of itself, in JSON.
func Status(config Config) ([]byte, error) {
	conn, _, admission, err := config.ask(&protocol.Hello{})
	if err != nil {
		return nil, config.explain(err)
	}
	conn.Close()
	return admission.Status, nil
}

// Dial joins a job on a server.
func Dial(config Config) (*Client, error) {
	host, _ := os.Hostname() // only for the server's status
	conn, key, _, err := config.ask(&protocol.Hello{Job: config.job(), Host: host, Program: filepath.Base(os.Args[0])})
	if err != nil {
		return nil, config.explain(err)
	}
	c, err := config.meetWorker(conn, key)
	if err != nil {
		conn.Close()
		return nil, config.explain(err)
	}
	return c, nil
}

// ask connects, and has the server's answer to hello. It returns the bare socket.
func (c *Config) ask(hello *protocol.Hello) (_ net.Conn, key *handshake.Key, admission *protocol.Admission, err error) {
	if key, err = protocol.ServerKey(c.Token, c.TLS); err != nil {
		return nil, nil, nil, err
	}
	var deadline time.Time
	if c.Timeout > 0 {
		deadline = time.Now().Add(c.Timeout)
	}
	conn, err := (&net.Dialer{Deadline: deadline}).Dial("tcp", c.Addr)
	if err != nil {
		return nil, nil, nil, err
	}
	conn.SetDeadline(deadline)
	stream, version, err := key.Client(conn, []byte(protocol.Version))
	if err == nil && string(version) != protocol.Version {
		err = fmt.Errorf("it speaks %q, and this build %q; install one version of tutti on both hosts", version, protocol.Version)
	}
	if err == nil {
		err = protocol.Write(stream, hello)
	}
	if err == nil {
		admission, err = protocol.Read[*protocol.Admission](stream)
	}
	if err == nil && admission.Refusal != "" {
		err = errors.New(admission.Refusal)
	}
	if err != nil {
		conn.Close()
	}
	return conn, key, admission, err
}

func (c *Config) meetWorker(conn net.Conn, server *handshake.Key) (*Client, error) {
	key, err := protocol.WorkerKey(protocol.WorkerSecret(server, c.job()), c.TLS)
	if err != nil {
		return nil, err
	}
	if _, err := conn.Write([]byte{0}); err != nil {
		return nil, err
	}
	socket, err := protocol.NewSocket(conn)
	if err != nil {
		return nil, err
	}
	socket.SetSilence(c.Timeout)
	stream, _, err := key.Client(socket, protocol.Greet(c.Timeout))
	if err != nil {
		socket.Close()
		return nil, fmt.Errorf("its worker did not start (%w); see the server's log", err)
	}
	client := newClient(*c, protocol.NewConn(socket, stream))
	if err := client.wait(client.welcome); err != nil {
		client.Close()
		return nil, err
	}
	return client, nil
}
