package protocol

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/tutti/tutti/internal/job"
	"github.com/tutti/tutti/internal/job/address"
	"github.com/tutti/tutti/internal/job/handshake"
	"github.com/tutti/tutti/internal/kv/shard"
)

// A server's address is its door. There a worker proves that it has the job's token, and is told where their
// pair meets. It then keeps that connection open, and silent, until it leaves its job: that is how a server
// knows that the job is still on.
type (
	knock struct {
		Version    int
		Transports []string
		Timeout    time.Duration
	}
	invitation struct {
		Version int
		Port    uint16
		Nonce   string
		Refusal string
	}
)

// pairTime bounds the making of a pair, whose ends are both known to be ready.
const pairTime = time.Minute

// NewKey returns the key to a job's servers. An empty token is TUTTI_TOKEN, or else the user's own.
func NewKey(token string, encrypt bool) (key *handshake.Key, err error) {
	if token = cmp.Or(token, strings.TrimSpace(os.Getenv("TUTTI_TOKEN"))); token == "" {
		if token, err = handshake.UserToken(); err != nil {
			return nil, fmt.Errorf("%w; set TUTTI_TOKEN to one secret for the workers and the servers", err)
		}
	}
	return handshake.NewKey(token, "parameter server", encrypt)
}

// CheckServers returns what is wrong with a list of servers' addresses, or nil.
func CheckServers(servers []string) error {
	if len(servers) > shard.MaxServers {
		return fmt.Errorf("%d servers are over the limit of %d", len(servers), shard.MaxServers)
	}
	for i, server := range servers {
		host, port, err := net.SplitHostPort(server)
		if n, bad := strconv.ParseUint(port, 10, 16); err != nil || bad != nil || n == 0 || host == "" || strings.ContainsAny(host, "@/ ") {
			return fmt.Errorf("%.80q is not the address of a server; write HOST:PORT, such as node1:29600 or [fd00::1]:29600", server)
		}
		if slices.Contains(servers[:i], server) {
			return fmt.Errorf("the server %s is listed twice", server)
		}
	}
	return nil
}

// watchDoor has the system find out, within about the timeout, when the other end's host is gone.
func watchDoor(socket net.Conn, timeout time.Duration) {
	if tcp, ok := socket.(*net.TCPConn); ok && timeout > 0 {
		every := max(timeout/4, time.Second)
		_ = tcp.SetKeepAliveConfig(net.KeepAliveConfig{Enable: true, Idle: every, Interval: every, Count: 4})
	}
}

// A Guest is a worker that a server has let in.
type Guest struct {
	Door   net.Conn
	config job.Config
}

// Admit runs the server's end of the handshake. config has the server's own settings.
func Admit(v *handshake.Incoming, key *handshake.Key, config job.Config, ports address.Ports) (*Guest, error) {
	var refusal error
	door, err := v.Shake(func(greeting []byte) []byte {
		var k knock
		answer := invitation{Version: version, Nonce: rand.Text()}
		if json.Unmarshal(greeting, &k) != nil || k.Version != version {
			refusal = fmt.Errorf("the server speaks version %d of the protocol and the worker %d; use one release of tutti for both", version, k.Version)
		} else {
			config.Listener, refusal = ports.Listen(address.Of(v.Socket.LocalAddr()).Addr())
		}
		if refusal != nil {
			answer.Refusal = refusal.Error()
		} else {
			answer.Port = address.Of(config.Listener.Addr()).Port()
		}
		config.Rank, config.Addr, config.Token = 0, "", hex.EncodeToString(key.Derive(answer.Nonce))
		config.Transports, config.Timeout = k.Transports, k.Timeout
		text, _ := json.Marshal(answer) // it has nothing that could fail
		return text
	})
	if err = cmp.Or(err, refusal); err != nil {
		if config.Listener != nil {
			config.Listener.Close()
		}
		v.Socket.Close()
		return nil, err
	}
	watchDoor(v.Socket, config.Timeout)
	return &Guest{door, config}, nil
}

// Pair makes the server's end of the pair.
func (g *Guest) Pair(ctx context.Context) (*Pair, error) {
	ctx, cancel := context.WithTimeout(ctx, pairTime)
	defer cancel()
	return joinPair(ctx, g.config)
}

// ErrRefused is in the error of a Dial that would fail again.
var ErrRefused = errors.New("refuses this worker")

// A Dialer makes a worker's pairs.
type Dialer struct {
	Key    *handshake.Key
	Config job.Config      // of the worker's job
	Life   context.Context // ends when the worker leaves that job
}

// Dial tries a server until ctx ends. Its errors read on from the server's name.
func (d Dialer) Dial(ctx context.Context, server string) (*Pair, error) {
	greeting, _ := json.Marshal(knock{version, d.Config.Transports, d.Config.Timeout}) // it has nothing that could fail
	search := &address.Search{Targets: []string{server}, GiveUp: refusalIn, Shake: func(socket net.Conn) (net.Conn, []byte, error) {
		watchDoor(socket, d.Config.Timeout)
		return d.Key.Client(socket, greeting)
	}}
	reminder := time.AfterFunc(10*time.Second, func() {
		d.Config.Log.Warn("tutti: the store is waiting for a server", "tried", search.Tried())
	})
	found, err := search.Run(ctx)
	reminder.Stop()
	if errors.Is(err, ErrRefused) {
		return nil, err
	} else if err != nil {
		return nil, fmt.Errorf("does not answer at %s: %w", search.Tried(), err)
	}
	pair, err := d.accept(ctx, found)
	if err != nil {
		found.Conn.Close()
		return nil, err
	}
	context.AfterFunc(d.Life, func() { found.Conn.Close() })
	return pair, nil
}

func refusalIn(errs []error) error {
	switch errs[0] {
	case handshake.ErrToken:
		return fmt.Errorf("%w, whose token differs; set TUTTI_TOKEN to one secret for the workers and the servers", ErrRefused)
	case handshake.ErrEncryption:
		return fmt.Errorf("%w: %w", ErrRefused, errs[0])
	case handshake.ErrStranger, handshake.ErrOtherJob:
		return fmt.Errorf("%w: what listens there is not tutti kv serve", ErrRefused)
	}
	return nil
}

func (d Dialer) accept(ctx context.Context, found address.Found) (*Pair, error) {
	var i invitation
	if err := json.Unmarshal(found.Greeting, &i); err != nil || i.Refusal != "" {
		return nil, fmt.Errorf("%w: %s", ErrRefused, cmp.Or(i.Refusal, "its answer makes no sense"))
	}
	ctx, cancel := context.WithTimeout(ctx, pairTime)
	defer cancel()
	go func() { // ends with the door
		_, _ = found.Conn.Read(make([]byte, 1))
		found.Conn.Close()
		cancel()
	}()
	config := d.Config
	config.Rank, config.Listener, config.Token = 1, nil, hex.EncodeToString(d.Key.Derive(i.Nonce))
	config.Addr = netip.AddrPortFrom(address.Of(found.Conn.RemoteAddr()).Addr(), i.Port).String()
	pair, err := joinPair(ctx, config)
	if err != nil {
		return nil, fmt.Errorf("let this worker in, but they could not be linked: %v", cause(err))
	}
	return pair, nil
}
