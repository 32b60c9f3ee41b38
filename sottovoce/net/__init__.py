"""What every networked party needs: certificates, a web server and process supervision."""
