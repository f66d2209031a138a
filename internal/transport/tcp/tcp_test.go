package tcp

import (
	"bytes"
	"crypto/tls"
	"math/rand/v2"
	"net"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/tutti/tutti/internal/transport"
	"github.com/tutti/tutti/internal/transport/transporttest"
)

type connect func(t *testing.T) (dialled, accepted net.Conn)

var connections = map[string]connect{"plain": plain, "TLS": secure}

func plain(t *testing.T) (dialled, accepted net.Conn) { return transporttest.Sockets(t, "tcp") }

type swappable struct{ net.Conn }

func (s *swappable) Swap(conn net.Conn) net.Conn {
	conn, s.Conn = s.Conn, conn
	return conn
}

func secure(t *testing.T) (dialled, accepted net.Conn) {
	source := httptest.NewTLSServer(nil) // only for its certificate
	source.Close()
	dialled, accepted = plain(t)
	client := tls.Client(&swappable{dialled}, &tls.Config{InsecureSkipVerify: true})
	server := tls.Server(&swappable{accepted}, source.TLS)
	done := make(chan error, 1)
	go func() { done <- server.Handshake() }()
	if err := client.Handshake(); err != nil {
		t.Fatal(err)
	}
	if err := <-done; err != nil {
		t.Fatal(err)
	}
	return client, server
}

// open returns the ends of a link of n connections, which is not yet striped.
func (c connect) open(t *testing.T, n int) (a, b *link) {
	a, b = new(link), new(link)
	for range n {
		dialled, accepted := c(t)
		for l, conn := range map[*link]net.Conn{a: dialled, b: accepted} {
			if _, err := l.Add(conn); err != nil {
				t.Fatal(err)
			}
		}
	}
	return a, b
}

func TestConformance(t *testing.T) {
	for name, c := range connections {
		t.Run(name, transporttest.Suite{Bytes: 16 << 20, Open: func(t *testing.T) (a, b transport.Link) {
			dialled, accepted := c(t)
			return transporttest.Link(t, Transport{}, dialled, accepted)
		}}.Run)
		t.Run(name+"/striped", transporttest.Suite{Bytes: 32 << 20, Open: func(t *testing.T) (_, _ transport.Link) {
			a, b := c.open(t, 3)
			for _, l := range []*link{a, b} {
				l.StripeSends(3)
				l.StripeReceives(3)
			}
			return a, b
		}}.Run)
	}
}

// The receiver has by then fetched bytes that were sent after the change.
func TestStripingBeginsInMidStream(t *testing.T) {
	for name, c := range connections {
		t.Run(name, func(t *testing.T) {
			a, b := c.open(t, 4)
			defer a.Close()
			defer b.Close()
			const before = 128
			data := make([]byte, 2<<20)
			_, _ = rand.NewChaCha8([32]byte{}).Read(data)
			if n, err := a.Send(nil, data[:before]); n != before || err != nil {
				t.Fatal(n, err)
			}
			a.StripeSends(4)
			var got []byte
			for sent, began := before, time.Now(); len(got) < len(data) && time.Since(began) < time.Minute; {
				n, err := a.Send(nil, data[sent:])
				if sent += n; err != nil {
					t.Fatal(err)
				}
				arrived, err := b.Peek(1, len(data))
				if err != nil {
					t.Fatal(err)
				}
				if len(got) < before {
					arrived = arrived[:min(len(arrived), before-len(got))]
				}
				got = append(got, arrived...)
				if b.Release(len(arrived)); len(arrived) > 0 && len(got) == before {
					b.StripeReceives(4)
				}
			}
			if !bytes.Equal(got, data) {
				t.Errorf("%d of %d bytes came, or not in order", len(got), len(data))
			}
		})
	}
}
