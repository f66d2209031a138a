package tcp

import (
	"crypto/tls"
	"net"
	"net/http/httptest"
	"testing"

	"github.com/tutti/tutti/internal/transport"
	"github.com/tutti/tutti/internal/transport/transporttest"
)

func TestConformance(t *testing.T) {
	transporttest.Suite{Bytes: 16 << 20, Open: func(t *testing.T) (a, b transport.Link) {
		dialled, accepted := transporttest.Sockets(t, "tcp")
		return transporttest.Link(t, Transport{}, dialled, accepted)
	}}.Run(t)
}

type swappable struct{ net.Conn }

func (s *swappable) Swap(conn net.Conn) net.Conn {
	conn, s.Conn = s.Conn, conn
	return conn
}

func TestConformanceWithTLS(t *testing.T) {
	source := httptest.NewTLSServer(nil) // only for its certificate
	source.Close()
	transporttest.Suite{Bytes: 16 << 20, Open: func(t *testing.T) (a, b transport.Link) {
		dialled, accepted := transporttest.Sockets(t, "tcp")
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
		return transporttest.Link(t, Transport{}, client, server)
	}}.Run(t)
}
